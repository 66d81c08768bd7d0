"""Cross-entropy: on its own, and in chunks together with the layer that gives its logits."""
