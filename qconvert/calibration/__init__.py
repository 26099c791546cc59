"""Text and images for calibration and evaluation: the bundled sets and users' own."""
