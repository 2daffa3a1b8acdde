TESTS += tests/python/pytest.sh
# The wheel's build tells sources from built files by .gitignore.
EXTRA_DIST += .gitignore pyproject.toml python/build_native.py python/quantcheck/py.typed \
	tests/python/pytest.sh
# Patterns, since naming a folder would also take its caches, and its logs from the build tree.
EXTRA_DIST += $(srcdir)/python/quantcheck/*.py $(srcdir)/tests/python/*.py \
	$(srcdir)/examples/python/*.py $(srcdir)/studies/*.py $(srcdir)/studies/faults/*.py
