"""Turns chats and text into tokens, and tokens back into text."""
