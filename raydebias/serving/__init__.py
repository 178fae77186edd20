"""Uses a saved model: predictions, scores, heat maps and ONNX."""
