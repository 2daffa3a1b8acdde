TESTS += tests/python/pytest.sh
EXTRA_DIST += pyproject.toml python/build_native.py python/quantcheck tests/python examples/python

dist-hook: drop-python-caches
.PHONY: drop-python-caches
drop-python-caches:
	find $(distdir) \( -name __pycache__ -o -name _native \) -prune -exec rm -rf {} +
