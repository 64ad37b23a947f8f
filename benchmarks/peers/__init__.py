"""The other libraries, each set up as an expert would: packed once, best layout, batch split to fit cache."""
