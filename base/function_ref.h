#pragma once

namespace pinwatch {

template <class Signature>
class FunctionRef;

// Refers to a lambda that outlives it. Unlike std::function it never allocates.
template <class Result, class... Arguments>
class FunctionRef<Result(Arguments...)> {
 public:
  template <class Lambda>
  FunctionRef(const Lambda& lambda)  // NOLINT(google-explicit-constructor)
      : lambda_(&lambda), invoke_([](const void* target, Arguments... arguments) {
          // A C cast, because a hook's result may be a pointer that is passed on as a number.
          return (Result)(*static_cast<const Lambda*>(target))(arguments...);
        }) {}

  Result operator()(Arguments... arguments) const { return invoke_(lambda_, arguments...); }

 private:
  const void* lambda_;
  Result (*invoke_)(const void*, Arguments...);
};

}  // namespace pinwatch
