#include "base/windows/system.hpp"

// These need <windows.h>.
#include <aclapi.h>
#include <sddl.h>

#include <vector>

namespace kiln {
namespace {

// A security identifier as text, such as S-1-5-18; empty if there is none.
std::wstring text_of(PSID identifier) {
  wchar_t* text = nullptr;
  if (!identifier || !ConvertSidToStringSidW(identifier, &text)) return {};
  const LocalMemory owner(text);
  return text;
}

// For the kinds of information that start with a pointer to an identifier.
std::wstring own_identifier(TOKEN_INFORMATION_CLASS kind) {
  HANDLE token = nullptr;
  if (!OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &token)) return {};
  const OwnedHandle owner(token);
  std::vector<PSID> room(64);
  auto bytes = static_cast<DWORD>(room.size() * sizeof(PSID));
  return GetTokenInformation(token, kind, room.data(), bytes, &bytes) ? text_of(room[0]) : L"";
}

bool is_trusted(PSID identifier, const std::wstring& user) {
  const std::wstring text = text_of(identifier);
  constexpr std::wstring_view kTrustedInstaller = L"S-1-5-80-956008885-3418522649-1831038044-1853292631-2271478464";
  // What is granted to a sandboxed app holds only for a user who has the same right.
  constexpr std::wstring_view kSandboxes = L"S-1-15-";
  return !text.empty() &&
         (text == user || text == kTrustedInstaller || text.starts_with(kSandboxes) ||
          IsWellKnownSid(identifier, WinLocalSystemSid) || IsWellKnownSid(identifier, WinBuiltinAdministratorsSid) ||
          IsWellKnownSid(identifier, WinCreatorOwnerSid) || IsWellKnownSid(identifier, WinCreatorOwnerRightsSid));
}

bool lets_others_write(ACL* list, const std::wstring& user) {
  // For a folder, the first two are the rights to add files and folders.
  constexpr ACCESS_MASK kWriting =
      FILE_WRITE_DATA | FILE_APPEND_DATA | FILE_DELETE_CHILD | WRITE_DAC | WRITE_OWNER | GENERIC_WRITE | GENERIC_ALL;
  if (!list) return true;  // as on FAT
  for (DWORD number = 0; number < list->AceCount; ++number) {
    void* found = nullptr;
    if (!GetAce(list, number, &found)) return true;
    auto* const entry = static_cast<ACCESS_ALLOWED_ACE*>(found);
    const BYTE type = entry->Header.AceType;
    const bool grants = (type == ACCESS_ALLOWED_ACE_TYPE || type == ACCESS_ALLOWED_CALLBACK_ACE_TYPE) &&
                        (entry->Header.AceFlags & INHERIT_ONLY_ACE) == 0;
    if (grants && (entry->Mask & kWriting) != 0 && !is_trusted(&entry->SidStart, user)) return true;
  }
  return false;
}

}  // namespace

LocalMemory private_descriptor() {
  // Inherits nothing, and passes itself on to all below. A sandboxed app must be named besides its user.
  std::wstring text = L"D:P(A;OICI;FA;;;" + own_identifier(TokenUser) + L")";
  if (const std::wstring sandbox = own_identifier(TokenAppContainerSid); !sandbox.empty())
    text += L"(A;OICI;FA;;;" + sandbox + L")";
  PSECURITY_DESCRIPTOR descriptor = nullptr;
  ConvertStringSecurityDescriptorToSecurityDescriptorW(text.c_str(), SDDL_REVISION_1, &descriptor, nullptr);
  return LocalMemory(descriptor);
}

std::string why_not_trusted(HANDLE file) {
  PSID owner = nullptr;
  ACL* list = nullptr;
  PSECURITY_DESCRIPTOR descriptor = nullptr;
  if (GetSecurityInfo(file, SE_FILE_OBJECT, OWNER_SECURITY_INFORMATION | DACL_SECURITY_INFORMATION, &owner, nullptr,
                      &list, nullptr, &descriptor) != ERROR_SUCCESS) {
    return "has permissions that cannot be read";
  }
  const LocalMemory memory(descriptor);
  const std::wstring user = own_identifier(TokenUser);
  if (lets_others_write(list, user)) return "can be written by other users";
  return is_trusted(owner, user) ? "" : "belongs to another user";
}

}  // namespace kiln
