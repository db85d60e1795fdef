"""A worker extension for vLLM, with which a test makes an engine compute wrong KV."""


class Spoiler:
    def flip_embeddings(self):
        """Negates the input embeddings. A second call restores them exactly."""
        for name, weight in self.model_runner.get_model().named_parameters():
            if "embed_tokens" in name:
                weight.data.neg_()
