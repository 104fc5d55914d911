"""One module for each library whose hooks can capture hidden states."""
