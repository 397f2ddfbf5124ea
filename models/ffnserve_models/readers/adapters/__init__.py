"""LoRA adapters, and the bases that they apply to."""
