"""Interactive panels: thin widgets over the plots."""
