"""The `language-model` task: GPT-2 on a stream of tokens."""
