"""Any array to pointer, shape, dtype, device and stream, and back."""
