"""What the fast paths of `accelerate` share."""
