"""Each writer takes chunks and their results, and counts the rows that it has written."""
