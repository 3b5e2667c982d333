"""What `explain` has to say, and its forms: text, tables and a picture."""
