"""Export a reranker as an ONNX graph, for serving."""
