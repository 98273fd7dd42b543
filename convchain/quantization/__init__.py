"""Calibration, and the choice of each layer's precision. It knows no file format."""
