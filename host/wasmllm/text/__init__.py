"""From prompts, chats and images to what a model reads, and from its tokens back to text."""
