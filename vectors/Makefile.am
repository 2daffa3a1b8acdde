vector_folders = $(patsubst $(srcdir)/%/,%,$(sort $(dir $(wildcard $(srcdir)/vectors/*/*.json))))
EXTRA_DIST += $(vector_folders)

BUILT_MODULES += .libs/quantcheck/vectors
.libs/quantcheck/vectors:
	$(AM_V_GEN)$(MKDIR_P) $(@D) && ln -sfn "$(abs_srcdir)/vectors" $@

install-data-local:
	for folder in $(vector_folders); do \
		$(MKDIR_P) "$(DESTDIR)$(pkgdatadir)/$$folder" && \
		$(INSTALL_DATA) $(srcdir)/$$folder/*.json "$(DESTDIR)$(pkgdatadir)/$$folder" || exit; \
	done
	$(MKDIR_P) "$(DESTDIR)$(moduledir)"
	ln -sfnr "$(DESTDIR)$(pkgdatadir)/vectors" "$(DESTDIR)$(moduledir)/vectors"

uninstall-local:
	rm -rf "$(DESTDIR)$(pkgdatadir)/vectors" "$(DESTDIR)$(moduledir)/vectors"
