"""What a guest can be granted, one module or package for each capability."""
