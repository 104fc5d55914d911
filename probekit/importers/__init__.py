"""Readers of states, labelled texts and other tools' transcripts."""
