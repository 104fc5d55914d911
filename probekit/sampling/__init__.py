"""Rollouts and chats, on the engine or at a remote server."""
