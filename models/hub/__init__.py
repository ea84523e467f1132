"""Pretrained language models from the Hugging Face Hub, for `--model=hf:NAME`."""
