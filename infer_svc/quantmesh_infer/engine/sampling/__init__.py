"""From logits to tokens: penalties, grammars and the sampler."""
