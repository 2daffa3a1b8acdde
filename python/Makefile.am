TESTS += tests/python/pytest.sh
# The wheel's build tells sources from built files by .gitignore.
EXTRA_DIST += .gitignore pyproject.toml python/build_native.py python/quantcheck tests/python \
	examples/python bench/peers.py bench/plot_peers.py

dist-hook: drop-python-caches
.PHONY: drop-python-caches
drop-python-caches:
	find $(distdir) \( -name __pycache__ -o -name _native \) -prune -exec rm -rf {} +
