"""Facts about FX graphs that the rules and the passes both need."""
