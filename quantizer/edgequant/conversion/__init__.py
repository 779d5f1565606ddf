"""The quantization state, and its conversion to quantize and dequantize nodes."""
