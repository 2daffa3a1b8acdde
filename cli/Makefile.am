cli_quantcheck_SOURCES += cli/cli.c cli/cli.h cli/main.c cli/progress.c
