"""The model as the learner and the embedded engine run it: prefix trees, LoRA layers and architecture checks."""
