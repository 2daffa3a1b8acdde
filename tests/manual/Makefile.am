TESTS += tests/manual/manual.sh
EXTRA_DIST += tests/manual/manual.sh tests/support/install.sh $(srcdir)/tests/manual/*.py
