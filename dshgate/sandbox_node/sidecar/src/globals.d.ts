// What the build supplies.

/// <reference types="@deepseek-ai/dsh-commands" />
/// <reference types="@deepseek-ai/dsh-skill" />

/** Every specifier that `shared` can load. */
declare const SHARED_MODULES: string[]
/** The names that each package in `LENT` exports. */
declare const LENT_EXPORTS: Record<string, Record<string, true>>
/** The release of the bundled dsh packages. */
declare const DSH_VERSION: string

declare module 'dshgate:boot' {
  export const { runChunk, importModule, setRequire, runtimeFolder }: typeof import('./boot.cjs')
}
