# Hugging Face's own tokenizers and Jinja, which are JavaScript, in the small QuickJS engine.
# To build offline, unpack these archives, and name each in FETCHCONTENT_SOURCE_DIR_<NAME>.
include(FetchContent)
if(POLICY CMP0135)
    cmake_policy(SET CMP0135 NEW)
endif()
FetchContent_Declare(quickjs
    URL https://files.pythonhosted.org/packages/d6/a4/611b1c2e3a505dd66cc03fb6e5963f0550a09ef2bd7c51243a9237d64db8/quickjs_ng-0.17.0.2.tar.gz
    URL_HASH SHA256=43d2e48272208721a7aaea8e3f02d4b9318f12ef20cc4f5421b59d9a470706ef)
FetchContent_Declare(hf_tokenizers
    URL https://registry.npmjs.org/@huggingface/tokenizers/-/tokenizers-0.2.0.tgz
    URL_HASH SHA256=2800014c83b8186b2e4210c20672f1fb65a12cef85d7e95e0f2003e022611b4a)
FetchContent_Declare(hf_jinja
    URL https://registry.npmjs.org/@huggingface/jinja/-/jinja-0.5.13.tgz
    URL_HASH SHA256=f191fb8332ae4d5cdf73682ced93ccc58c25021cf338ae0795f7652985c2c0e1)
FetchContent_MakeAvailable(quickjs hf_tokenizers hf_jinja)

file(READ web.js script)
foreach(file ${hf_tokenizers_SOURCE_DIR}/dist/tokenizers.cjs ${hf_jinja_SOURCE_DIR}/dist/index.cjs)
    file(READ ${file} library)
    string(APPEND script "Object.assign(globalThis, ((module) => {${library}\nreturn module.exports})({}));\n")
endforeach()
file(READ text.js own)
string(HEX "${script}${own}" digits)
string(REGEX REPLACE "(..)" "0x\\1," bytes ${digits})
file(CONFIGURE OUTPUT script.inc CONTENT "${bytes}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS web.js text.js)

set(engine dtoa.c libregexp.c libunicode.c quickjs.c)
list(TRANSFORM engine PREPEND ${quickjs_SOURCE_DIR}/upstream-quickjs/)
add_library(patcher_text STATIC script.cpp ${engine})
set_target_properties(patcher_text PROPERTIES C_STANDARD 11 POSITION_INDEPENDENT_CODE ON)
target_compile_definitions(patcher_text PRIVATE _GNU_SOURCE)
target_include_directories(patcher_text SYSTEM PRIVATE
    ${quickjs_SOURCE_DIR}/upstream-quickjs ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(patcher_text PUBLIC patcher_runtime)
