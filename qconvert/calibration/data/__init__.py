"""Reads the user's data files as rows of text, chats and images."""
