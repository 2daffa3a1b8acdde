pkgconfigdir = $(libdir)/pkgconfig
pkgconfig_DATA = packaging/quantcheck.pc

# Make writes these, since configure would leave ${prefix} in the folders' names.
cmakedir = $(libdir)/cmake/quantcheck
cmake_DATA = packaging/quantcheck-config.cmake packaging/quantcheck-config-version.cmake
$(cmake_DATA): %: %.in Makefile
	$(AM_V_GEN)sed -e 's|[@]VERSION@|$(VERSION)|' -e 's|[@]cmakedir@|$(cmakedir)|' \
		-e 's|[@]bindir@|$(bindir)|' -e 's|[@]libdir@|$(libdir)|' \
		-e 's|[@]includedir@|$(includedir)|' $< >$@
CLEANFILES += $(cmake_DATA)
EXTRA_DIST += $(cmake_DATA:=.in) packaging/wheel-config.cmake
