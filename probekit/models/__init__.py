"""Loading models, sampling from them and capturing their hidden states."""
