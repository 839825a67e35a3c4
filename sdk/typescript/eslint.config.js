import tseslint from "typescript-eslint";

export default [
  { ignores: ["dist", "eslint.config.js"] },
  ...tseslint.configs.recommendedTypeChecked,
  { languageOptions: { parserOptions: { projectService: true } } },
];
