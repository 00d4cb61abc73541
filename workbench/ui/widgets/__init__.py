"""Parts of panels. Those with a .js file have a half that runs in the browser."""
