#include "server/flag_sources.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <map>

#include "absl/flags/reflection.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "kernels/runtime/status.h"
#include "server/rpc/text_file.h"

namespace kernelwire {
namespace {

constexpr absl::string_view kPrefix = "KERNELWIRE_";

// Whether the names differ by at most one character added, dropped or changed, or two swapped.
bool NearlyEqual(absl::string_view left, absl::string_view right) {
  for (; !left.empty() && !right.empty() && left.front() == right.front(); right.remove_prefix(1)) {
    left.remove_prefix(1);
  }
  for (; !left.empty() && !right.empty() && left.back() == right.back(); right.remove_suffix(1)) {
    left.remove_suffix(1);
  }
  if (left.size() == 2 && right.size() == 2) return left[0] == right[1] && left[1] == right[0];
  return std::max(left.size(), right.size()) <= 1;
}

// Removes either of Abseil's spellings of the flag's name, and says whether there was one.
bool ConsumeFlagFile(absl::string_view& word) {
  return absl::ConsumePrefix(&word, "--flagfile") || absl::ConsumePrefix(&word, "-flagfile");
}

absl::Status AppendFlagFile(const std::string& path, std::vector<std::string>& words) {
  KW_ASSIGN_OR_RETURN(std::vector<TextLine> lines, ReadTextFile(path));
  for (auto& [number, text] : lines) {
    if (text.front() != '-') {
      return InvalidArgument("line ", number, " of ", Quoted(path), " is not --FLAG=VALUE");
    }
    // Abseil would follow a cycle of files for ever.
    if (absl::string_view word = text; ConsumeFlagFile(word)) {
      return InvalidArgument("line ", number, " of ", Quoted(path),
                             " names a flag file, which only the command line may");
    }
    words.push_back(std::move(text));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status SetFlagsFromEnvironment(absl::string_view source_file) {
  std::map<std::string, absl::CommandLineFlag*> flags;
  for (const auto& [name, flag] : absl::GetAllFlags()) {
    if (flag->Filename() != source_file) continue;
    flags[absl::StrCat(kPrefix, absl::AsciiStrToUpper(name))] = flag;
  }
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::pair<std::string, std::string> variable =
        absl::StrSplit(*entry, absl::MaxSplits('=', 1));
    const auto& [name, value] = variable;
    if (const auto found = flags.find(name); found != flags.end()) {
      if (std::string error; !found->second->ParseFrom(value, &error)) {
        return InvalidArgument(name, " is ", Quoted(value), ", which --", found->second->Name(),
                               " cannot be");
      }
    } else if (absl::StartsWith(name, kPrefix)) {
      // Others must pass: Kubernetes sets KERNELWIRE_PORT and more for a Service of that name.
      for (const auto& [known, flag] : flags) {
        if (!NearlyEqual(absl::AsciiStrToUpper(name), known)) continue;
        return InvalidArgument(Quoted(name), " is not a setting; did you mean ", known, "?");
      }
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> ExpandFlagFiles(int argc, char** argv) {
  std::vector<std::string> words = {argv[0]};
  if (const char* path = std::getenv("KERNELWIRE_FLAGFILE"); path != nullptr && *path != '\0') {
    KW_RETURN_IF_ERROR(WithContext(AppendFlagFile(path, words), "KERNELWIRE_FLAGFILE"));
  }
  for (int i = 1; i < argc; ++i) {
    absl::string_view word = argv[i];
    const bool names_file = ConsumeFlagFile(word);
    if (names_file && word.empty() && i + 1 < argc) {
      word = argv[++i];
    } else if (!names_file || !absl::ConsumePrefix(&word, "=")) {
      words.emplace_back(argv[i]);
      continue;
    }
    KW_RETURN_IF_ERROR(WithContext(AppendFlagFile(std::string(word), words), "--flagfile"));
  }
  return words;
}

}  // namespace kernelwire
