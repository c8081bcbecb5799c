# patcher::runtime needs only ncnn, and is all in its headers. Its optional parts are
# patcher::text, with tokenizers and chat templates, and patcher::json, which reads a manifest.
cmake_minimum_required(VERSION 3.18)
project(patcher VERSION 0.1.0 LANGUAGES C CXX)

option(PATCHER_TEXT "Build patcher::text, for which CMake downloads three libraries" OFF)
option(PATCHER_JSON "Add patcher::json, which needs nlohmann_json" OFF)
option(PATCHER_RUNNER "Build the program that proves and times a bundle on a device" OFF)

if(NOT TARGET ncnn)
    find_package(ncnn REQUIRED)
endif()

function(patcher_part name)
    add_library(patcher::${name} ALIAS patcher_${name})
    set_target_properties(patcher_${name} PROPERTIES EXPORT_NAME ${name})
    install(TARGETS patcher_${name} EXPORT patcher)
endfunction()

add_library(patcher_runtime INTERFACE)
target_include_directories(patcher_runtime INTERFACE
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_compile_features(patcher_runtime INTERFACE cxx_std_17)
target_link_libraries(patcher_runtime INTERFACE ncnn)
patcher_part(runtime)
set(needs "find_dependency(ncnn)")

if(PATCHER_TEXT)
    add_subdirectory(text)
    patcher_part(text)
endif()

if(PATCHER_JSON)
    find_package(nlohmann_json 3.9 REQUIRED)
    add_library(patcher_json INTERFACE)
    target_link_libraries(patcher_json INTERFACE patcher_runtime nlohmann_json::nlohmann_json)
    patcher_part(json)
    string(APPEND needs "\nfind_dependency(nlohmann_json)")
endif()

if(PATCHER_RUNNER)
    add_executable(runner tools/runner.cpp)
    target_link_libraries(runner PRIVATE patcher_runtime $<TARGET_NAME_IF_EXISTS:patcher_text>)
    target_compile_definitions(runner PRIVATE HAS_TEXT=$<BOOL:${PATCHER_TEXT}>)
endif()

file(WRITE ${PROJECT_BINARY_DIR}/patcherConfig.cmake "include(CMakeFindDependencyMacro)\n${needs}
include(\${CMAKE_CURRENT_LIST_DIR}/patcher.cmake)\n")
install(DIRECTORY include/patcher DESTINATION include)
install(EXPORT patcher NAMESPACE patcher:: DESTINATION lib/cmake/patcher)
install(FILES ${PROJECT_BINARY_DIR}/patcherConfig.cmake DESTINATION lib/cmake/patcher)
