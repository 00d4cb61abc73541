"""The widgets that panels are made of. A widget with a .js file runs partly in the browser."""
