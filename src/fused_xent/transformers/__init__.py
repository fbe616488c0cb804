"""The loss of language models in Hugging Face Transformers."""

from fused_xent.transformers._loss import causal_lm_loss
from fused_xent.transformers._patch import patch, unpatch

__all__ = ["causal_lm_loss", "patch", "unpatch"]
