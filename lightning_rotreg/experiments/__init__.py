"""Reference models, data and the demo, for the command line. The library does not import them."""
