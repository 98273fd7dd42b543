"""Sets of photos and their labels, from each way that people keep them."""
