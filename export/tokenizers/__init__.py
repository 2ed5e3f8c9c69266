"""Find the tokenizer that a model was trained with, turn it into a tokenizer.json, and check that."""
