"""Pictures and explanations of layouts and plans, for the terminal, SVG, a web page and notebooks."""
