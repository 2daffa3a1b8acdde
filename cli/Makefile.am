cli_quantcheck_SOURCES += cli/checkpoints.c cli/checkpoints.h cli/cli.c cli/cli.h \
	cli/conversion.c cli/conversion.h cli/dequantize.c cli/inspect.c cli/main.c cli/progress.c \
	cli/compare.c cli/quantize.c

# The page is made by running the command.
if !CROSS_COMPILING
nodist_man_MANS = quantcheck.1
endif
CLEANFILES += quantcheck.1
quantcheck.1: cli/quantcheck cli/manual.sh
	$(AM_V_GEN)$(SHELL) $(srcdir)/cli/manual.sh cli/quantcheck >$@.new && mv $@.new $@

TESTS += tests/cli/main.sh
EXTRA_DIST += cli/manual.sh tests/cli/main.sh
