"""The `huggingface` task: fine-tuning a pretrained transformers model."""
