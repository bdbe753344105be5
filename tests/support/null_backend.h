// A backend that accepts everything and registers nothing, for programs in C or C++.
#pragma once

#include <pinwatch/pinwatch.h>

static inline int accept_any(void* context, struct pinwatch_region* region) {
  return (void)context, (void)region, 0;
}

static inline int forget_any(void* context, const struct pinwatch_region* region) {
  return (void)context, (void)region, 0;
}

// NOLINTBEGIN(modernize-use-nullptr): C has none
static const struct pinwatch_backend kNullBackend = {
    sizeof(struct pinwatch_backend), NULL, accept_any, forget_any, NULL, NULL, 0};
// NOLINTEND(modernize-use-nullptr)
