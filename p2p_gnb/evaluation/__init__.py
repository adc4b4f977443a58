"""How good a predictor is: counts on test rows, the metrics made from them, and their sections."""
