"""An exported model at work, without PyTorch: its folder, the ONNX runner and Reporter."""
