"""Array helpers, argument checks, compilation and threads: what every other layer builds on."""
