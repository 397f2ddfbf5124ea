from tests.quick import shorten_polls

shorten_polls()
