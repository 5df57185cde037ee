# Runs at installation: copies the licence of each Debian package whose library was packed.
get_filename_component(prefix ${CMAKE_INSTALL_PREFIX} ABSOLUTE)
file(GLOB libraries RELATIVE $ENV{DESTDIR}${prefix}/lib $ENV{DESTDIR}${prefix}/lib/*.so.*)
list(TRANSFORM libraries PREPEND "*/")
execute_process(COMMAND dpkg-query --search ${libraries} OUTPUT_VARIABLE owners)
string(REGEX MATCHALL "[^\n]+" owners "${owners}")
list(TRANSFORM owners REPLACE ":.*" "")
list(REMOVE_DUPLICATES owners)
foreach(package IN LISTS owners)
  file(INSTALL /usr/share/doc/${package}/copyright OPTIONAL
    DESTINATION ${prefix}/share/doc/kernelwire/${package})
endforeach()
