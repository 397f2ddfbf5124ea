"""Matrix products, from packed weights of any format."""
