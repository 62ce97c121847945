"""The JSON of other people's protocols, declared once for our server and our client."""
